"""Files of tagged words. One that leaves a doubt is refused, with the option that settles it."""
