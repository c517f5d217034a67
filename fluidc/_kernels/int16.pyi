from fluidc._kernels.choices import Choice

choice: Choice
DEEPEST: int
