"""The OpenAI protocols: completions, chat completions and Responses."""
