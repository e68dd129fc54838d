"""LoRA adapters as PEFT saves them. docs/lora.md describes what is read."""
