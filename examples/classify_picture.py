"""Name what a picture shows, with a vision transformer. Needs `tensorweld[models]`."""

import argparse
import sys

import tensorweld as tw
from tensorweld.models import ImageClassifier


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture")
    parser.add_argument("--model", default="google/vit-base-patch16-224", help="a name or a folder")
    options = parser.parse_args()
    try:
        found = ImageClassifier(options.model).classify(options.picture)
    except (tw.TensorweldError, OSError, ImportError) as error:
        sys.exit(f"error: {error}")
    for label, probability in found:
        print(f"{probability:6.1%}  {label}")


if __name__ == "__main__":
    main()
