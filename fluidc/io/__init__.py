from fluidc.io.loaders import *
from fluidc.io.readers import *
