"""Facts about the host that readers and commands share: its memory, what a file holds, and what is safe to print."""
