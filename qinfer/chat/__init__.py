"""Chats, whatever the API: messages and tools in, and reasoning, text and tool calls out."""
