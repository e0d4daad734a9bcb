"""The model card of an export: its README.md, written from the export's own files."""
