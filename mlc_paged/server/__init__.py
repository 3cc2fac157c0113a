"""The serve daemon. HTTP and text run here, and the engine in a process of its own."""
