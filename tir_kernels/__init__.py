"""PrimFunc factories. They know shapes, dtypes and cache layouts, and no model."""
