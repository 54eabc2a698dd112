"""From a document to a program. Loads no weights and never imports torch."""
