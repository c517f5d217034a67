"""Running a recurrent model on frames as they arrive."""

from fluidc.streaming.stream import Stream
