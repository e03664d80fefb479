"""Return distributions of a policy in a known model, with certified error bounds."""
