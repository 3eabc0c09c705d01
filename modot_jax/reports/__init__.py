"""Evaluation results, and their JSON, table and HTML formats."""
