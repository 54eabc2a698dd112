"""The syntax of documents, and their parser."""
