"""Planning in a known model: values, return distributions and risk-optimal policies."""
