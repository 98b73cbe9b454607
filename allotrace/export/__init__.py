"""Writers of other tools' formats. What takes analysis, such as a curve or a block's life, is handed to them."""
