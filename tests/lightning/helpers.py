"""A class of the script's own that is not in the file of its LightningModule."""


class Meter:
    def __init__(self):
        self.total = 0.0

    def add(self, value):
        self.total += value
        return self.total
