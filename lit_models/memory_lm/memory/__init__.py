"""A language model that is trained with short- and long-term memory."""
