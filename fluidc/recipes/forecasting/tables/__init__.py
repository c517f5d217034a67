"""Reading a table of readings. Only this package needs pandas, so it is imported when used."""

try:
    import pandas
except ImportError:
    raise ImportError("the forecaster needs pandas: pip install 'fluidc[forecast]'") from None
