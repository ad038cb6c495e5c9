"""Fitting on several devices, each of which holds some rows or some problems."""
