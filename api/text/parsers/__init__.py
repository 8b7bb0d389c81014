"""How models write reasoning and tool calls. Each format has the file that its name in the settings says."""
