"""What each head does, in words for a reader who has not met it."""

_DESCRIPTIONS = {
    "nb": "naive Bayes, which models each feature of each class on its own",
    "lr": "logistic regression, which learns how much each feature speaks for each class",
    "lr-cv": "logistic regression, with its guard against overfitting tuned by cross-validation",
    "ncm": "it answers with the class whose average is nearest",
    "lda": "it answers with the class whose average is nearest, allowing for features that vary together",
    "semi": "it starts from each class's average, and refines that with your unlabelled data",
    "auto": "a blend of several simple classifiers, weighted by how well each predicts labels that it has not seen",
    "zero-shot": "it answers with the class whose name best describes the image, and needs no labels",
    "knn": "it answers with a vote of the most similar labelled examples",
    "hmm": "a hidden Markov model, which also learns which label tends to follow which",
    "crf": "a conditional random field, which is logistic regression that also learns which label follows which",
}


def describe_head(name: str) -> str:
    """Give a clause that can follow a colon. A head that has no description is named."""
    return _DESCRIPTIONS.get(name, name)
