"""GPTQ calibration of a 16-bit model, one layer at a time. docs/quantization.md describes the method."""
