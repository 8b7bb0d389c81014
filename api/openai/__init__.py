"""OpenAI's dialect, with vLLM's additions. It only translates, to a Query and from events."""
