"""Relax model definitions. `config` and `weights` work without TVM."""
