"""Crammer and Singer's QP, in which all classes are fitted jointly."""
