"""Thin layers over the repositories, one for each framework. Each needs its extra."""
