NGRAM = {"method": "ngram"}


def verify(llm, outputs):
    return llm.verify(outputs, use_tqdm=False)
