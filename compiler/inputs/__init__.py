"""The compiler's only I/O: documents, tables, tensors, and a model's config and tokenizer."""
