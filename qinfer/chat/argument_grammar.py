"""The grammar of one tool's arguments, from its JSON schema, in the syntax of the model's family."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from ..engine.grammars import quoted
from .formats import BareKeys, CallFormat, Tags
from .lark import Lark
from .request import Schema
from .schemas import key_of, referred_to, type_of
from .string_formats import STRING_FORMATS

# The keys that have been written are the bits of one integer.
_MOST_KEYS = 64
_DEFINITIONS = ("$defs", "definitions")
_NOT_OBEYED = {
    "object": {"minProperties", "maxProperties", "patternProperties", "propertyNames", "dependentRequired"},
    "array": {"prefixItems", "uniqueItems", "contains", "unevaluatedItems"},
    "any": {"allOf", "not", "if", "dependencies", "dependentSchemas", "unevaluatedProperties"},
}
_ANNOTATIONS = {"title", "description", "default", "examples", "$schema", "$comment", *_DEFINITIONS}
_REFERENCE = re.compile(r'"\$ref": ("#/(?:\$defs|definitions)/(?:[^"/\\]|\\.)*)')
_ALL_TYPES = ["string", "number", "boolean", "null", "array", "object"]
# Templates write JSON on one line, and an answer that does so too is found in the prefix cache at the next turn.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


class UnsupportedSchemaError(ValueError):
    pass


class ArgumentGrammar:
    """A tool's parameters may come in any order: a model that had to skip one could never come back to it."""

    def __init__(self, lark: Lark, calls: CallFormat, root: Schema, is_strict: bool) -> None:
        self._lark, self._syntax, self._root, self._is_strict = lark, calls.arguments, root, is_strict
        self._rules: dict[str, str] = {}

    def expression(self) -> str:
        root = self._root
        while "$ref" in root and not root.keys() - _ANNOTATIONS - {"$ref"} and root is self._root:
            root = self._target(root)
        is_plain = not root.keys() & {"$ref", "anyOf", "oneOf", "enum", *_NOT_OBEYED["object"], *_NOT_OBEYED["any"]}
        # A part of the schema takes only the definitions along.
        is_plain &= not re.search(r'"\$ref": "(?!#/(\$defs|definitions)/)', json.dumps(self._root))
        is_plain &= len(_properties(root)) <= _MOST_KEYS
        if isinstance(self._syntax, BareKeys):
            return self._own_syntax({**root, "type": "object"})
        if isinstance(tags := self._syntax, Tags):
            if not is_plain:
                raise UnsupportedSchemaError(f"it is not a plain object of at most {_MOST_KEYS} parameters")
            return self._tags(root, tags)
        if not (is_plain and _properties(root)):
            return self._json({**root, "type": "object"})
        pairs = self._any_order(root, "/, ?/", lambda key, each: f"{quoted(quoted(key))} /: ?/ {self._json(each)}")
        return f'"{{" {pairs} "}}"'

    def _any_order(self, schema: Schema, separator: str, pair: Callable[[str, Any], str]) -> str:
        required, properties = schema.get("required", ()), _properties(schema)
        if len(properties) > _MOST_KEYS:
            raise UnsupportedSchemaError(f"an object has more than {_MOST_KEYS} properties")
        keys = sorted(properties, key=lambda key: key not in required)
        pairs, rest = [self._lark.rule(pair(key, properties[key])) for key in keys], self._lark.new_name()
        ending = f'"" %if is_ones([0:{len(set(required))}])' if required else '""'
        further = (f"{separator} {each} {rest}::set_bit({bit}) %if bit_clear({bit})" for bit, each in enumerate(pairs))
        self._lark.define(f"{rest}::_", "\n    | ".join([ending, *further]))
        firsts = self._lark.rule(" | ".join(f"{each} {rest}::{1 << bit:#x}" for bit, each in enumerate(pairs)))
        return firsts if required else f"{firsts}?"

    def _json(self, schema: Any) -> str:
        schema = {} if schema is True else self._definitions_for(schema) | dict(schema)
        leniency = {} if self._is_strict else {"lenient": True, "coerce_one_of": True}
        return self._lark.rule(f"%json {json.dumps(schema | {'x-guidance': _SPACING | leniency})}")

    def _unquoted(self, kind: str, schema: Schema) -> str:
        """A model that knows only Python's `None` would have to make up a value, if that were not allowed."""
        if kind not in ("null", "boolean"):
            return self._json(schema)
        values = schema.get("enum", [None] if kind == "null" else [True, False])
        return f"({' | '.join(quoted(spell(value)) for value in values for spell in (json.dumps, repr))})"

    def _definitions_for(self, schema: Schema) -> dict[str, Any]:
        """Return only the definitions that a part needs. Each parameter has a copy of its own."""
        needed: dict[str, Any] = {}
        waiting = [schema]
        while waiting:
            for found in _REFERENCE.findall(json.dumps(waiting.pop())):
                _, key, step = (reference := json.loads(f'{found}"')).split("/")
                name, target = key_of(step), referred_to(self._root, reference)
                if target is not None and name not in needed.setdefault(key, {}):
                    needed[key][name] = target
                    waiting.append(target)
        return needed

    def _tags(self, schema: Schema, tags: Tags) -> str:
        lark, closing = self._lark, tags.after_value + "\n"

        def pair(key: str, each: Any) -> str:
            values = []
            for kind, option in self._options(each):
                if kind == "string":
                    values.append(lark.text_then(closing, self._string_form(option), tags.padding))
                else:
                    values.append(f"{self._unquoted(kind, option)} {lark.literal(tags.padding + closing)}")
            return f"{lark.literal(tags.before_key)} {key} ({' | '.join(values)})"

        padding = quoted(tags.padding) if tags.padding else ""
        after_key = f"{lark.literal(tags.after_key)} {padding}"
        if _properties(schema):
            return self._any_order(schema, "", lambda key, each: pair(f"{quoted(key)} {after_key}", each))
        if (others := schema.get("additionalProperties", True)) is False:
            return ""
        return "(" + pair(f"/[\\w.-]+/ {after_key}", {"type": "string"} if others is True else others) + ")*"

    def _own_syntax(self, schema: Any) -> str:
        """Return the rule for a value with bare keys. Rules are known by their schema, so one may hold itself."""
        if (text := json.dumps(schema)) not in self._rules:
            self._rules[text] = self._lark.new_name()
            options = (self._own_value(kind, option) for kind, option in self._options(schema))
            self._lark.define(self._rules[text], " | ".join(options))
        return self._rules[text]

    def _own_value(self, kind: str, schema: Schema) -> str:
        assert isinstance(self._syntax, BareKeys)
        lark, quote = self._lark, self._syntax.quote
        if kind == "string":
            return f"{lark.literal(quote)} {lark.text_then(quote, self._string_form(schema))}"
        if kind not in ("array", "object"):
            return self._unquoted(kind, schema)
        self._refuse(schema, _NOT_OBEYED[kind] | {"enum"})
        if kind == "array":
            least, most = int(schema.get("minItems", 0)), schema.get("maxItems")
            item = self._own_syntax(schema.get("items", {}))
            items = f'({item} ("," {item}){{{max(least - 1, 0)},{"" if most is None else int(most) - 1}}})'
            return f'"[" {"" if most == 0 else items if least else items + "?"} "]"'
        if _properties(schema):
            pairs = self._any_order(schema, '","', lambda key, each: f"{quoted(key + ':')} {self._own_syntax(each)}")
        elif (others := schema.get("additionalProperties", True)) is False:
            pairs = ""
        else:
            pair = f"/[\\w.-]+:/ {self._own_syntax(others)}"
            pairs = f'({pair} ("," {pair})*)?'
        return f'"{{" {pairs} "}}"'

    def _options(self, schema: Any) -> list[tuple[str, Schema]]:
        """Split a schema into alternatives that have one type each."""
        self._lark.check_size()
        schema = {} if schema is True else schema
        self._refuse(schema, _NOT_OBEYED["any"] | {"oneOf"})
        if key := next((key for key in ("$ref", "anyOf", "oneOf") if key in schema), None):
            parts = [self._target(schema)] if key == "$ref" else schema[key]
            others = {name: value for name, value in schema.items() if name != key and name not in _ANNOTATIONS}
            for part in parts:
                self._refuse(part, {name for name in others if part.get(name) != others[name]})
            return [option for part in parts for option in self._options({**others, **part})]
        kinds = schema.get("type", _ALL_TYPES)
        kinds = [kinds] if isinstance(kinds, str) else kinds
        if (values := [schema["const"]] if "const" in schema else schema.get("enum")) is None:
            return [(kind, {**schema, "type": kind}) for kind in kinds]
        groups = {
            kind: [each for each in values if type_of(each) == kind.replace("integer", "number")] for kind in kinds
        }
        return [(kind, {**schema, "type": kind, "enum": group}) for kind, group in groups.items() if group]

    def _string_form(self, schema: Schema) -> str:
        forms = [f"/(?s:.){{{int(schema.get('minLength', 0))},{schema.get('maxLength', '')}}}/"]
        if "enum" in schema:
            forms.append(f"({' | '.join(map(quoted, schema['enum']))})")
        if (form := schema.get("format")) in STRING_FORMATS:
            forms.append(_as_terminal(f"^{STRING_FORMATS[form]}$"))
        else:
            self._refuse(schema, {"format"})
        if "pattern" in schema and self._is_strict:
            forms.append(_as_terminal(schema["pattern"]))
        return " & ".join(forms)

    def _target(self, schema: Schema) -> Schema:
        if not isinstance(target := referred_to(self._root, schema["$ref"]), Mapping):
            raise UnsupportedSchemaError(f"it has no part {schema['$ref']:.80}")
        return target

    def _refuse(self, schema: Schema, keywords: set[str]) -> None:
        if self._is_strict and (found := schema.keys() & keywords):
            raise UnsupportedSchemaError(f"{min(found)} cannot be enforced in this model's format")


def _properties(schema: Schema) -> dict[str, Any]:
    others = schema.get("additionalProperties", True)
    required = dict.fromkeys(schema.get("required", ()), others)
    given = required | dict(schema.get("properties", {}))
    return {key: each for key, each in given.items() if each is not False or key in required}


def _as_terminal(pattern: str) -> str:
    """A schema's pattern may match anywhere, and a terminal matches the whole text."""
    has_end = re.sub(r"\\.", "x", pattern).endswith("$")
    inner = (pattern[:-1] if has_end else pattern).removeprefix("^")
    before, after = ("" if is_anchored else "(?s:.*)" for is_anchored in (pattern[:1] == "^", has_end))
    escaped = re.sub(r"\\.|[/\n]", lambda found: {"/": "\\/", "\n": "\\n"}.get(found[0], found[0]), inner)
    return f"/{before}(?:{escaped}){after}/"
