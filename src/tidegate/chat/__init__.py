"""Messages to tokens; tokens to reasoning, text and tool calls."""
