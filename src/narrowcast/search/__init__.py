"""Choose a recipe for each op. No session is opened here: measurements are handed in."""
