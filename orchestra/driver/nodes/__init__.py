"""Which nodes a job may use: waiting for them, checking them, and leaving them out."""
