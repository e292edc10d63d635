"""Quality against training time. docs/recipe.md has the method, and the commands."""
