"""Fixed effects: the sums that merge, and the solve that takes the effects out of them. See docs/effects.md."""
