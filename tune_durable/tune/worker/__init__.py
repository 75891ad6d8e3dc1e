"""What runs beside a trainable: its storage context, and its uploads and downloads."""
