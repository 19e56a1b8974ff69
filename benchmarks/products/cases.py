"""The shapes of the product suite. A case is a layer, named `inputs x outputs`, and a number of rows."""

OURS, LIBRARY = "stridewise", "F.linear"
CONTENDERS = (LIBRARY, OURS)

LAYERS = ("384x384", "576x1536", "1536x576", "768x3072", "1000x2500", "4096x4096", "576x49152")
FEW_ROWS = ("1", "2", "4", "7", "16", "32")
ROWS = (*FEW_ROWS, "128", "1024")
DTYPES = ("float32", "bfloat16")
