"""The audit log and the transcript."""
