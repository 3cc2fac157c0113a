"""Runs a compiled library. The only running code that touches TVM, and only its runtime."""
