"""Find the passage that answers a question, with an accelerated SentenceTransformer.

python -m examples.semantic_search "Where do penguins live?"
"""

import sys

from sentence_transformers import SentenceTransformer

import itc_mlir as itc

PASSAGES = [
    "A compiler translates source code into machine code.",
    "Penguins are found almost only in the southern hemisphere.",
    "Bread rises because yeast gives off carbon dioxide.",
    "The Nile flows north through Egypt into the Mediterranean.",
]

if __name__ == "__main__":
    model = itc.accelerate(SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2"))
    passages = model.encode(PASSAGES)
    for question in sys.argv[1:] or ["Where do penguins live?"]:
        print(PASSAGES[model.similarity(model.encode(question), passages).argmax()])
