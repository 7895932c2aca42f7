"""What the writer and the reader of operator logs share: a log's folder, and the format of the files in it."""
