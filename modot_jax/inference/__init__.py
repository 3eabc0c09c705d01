"""Runs a trained model on images. The entry point is `predictor.Predictor`."""
