"""What the parts agree on: settings, options, limits, errors, messages and the one validator."""
