"""The mechanics under the training loops: data, ranks, checkpoints and logs. No loss and no loop is in here."""

VERSION = "0.3.0"
