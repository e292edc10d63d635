"""Speed and memory, beside diffusers. docs/performance.md has the method and the figures."""
