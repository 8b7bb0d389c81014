"""How models write reasoning and tool calls. Each format's file has the format's name in the settings."""
