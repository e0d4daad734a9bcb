"""What the two language models share: batches, tokens, documents, search and sampling."""
