"""Runs a LangChain pipeline that embeds, searches, reranks and answers, with all three models on one port."""

from langchain_cohere import CohereRerank
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from serving import arguments, serve

# No model knows these, so a right answer can come only from the right passage.
PASSAGES = [
    "The ferry to Orlin Island leaves from pier 7.",
    "Bicycles travel free on the ferry to Orlin Island.",
    "The ferry to Cape Verrow leaves from pier 3.",
    "The lighthouse on Orlin Island is painted green.",
    "The lighthouse at Cape Verrow is painted orange.",
    "The lighthouse on Orlin Island is closed in winter.",
    "The harbour library opens on Thursday only.",
    "The harbour bakery is known for its plum bread.",
]
QUESTIONS = {
    "From which pier does the boat to Orlin Island leave?": (0, "7"),
    "What colour is the Cape Verrow lighthouse?": (4, "orange"),
    "On which day can I borrow books at the harbour?": (6, "thursday"),
}


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--embedder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--reranker", default="cross-encoder/ms-marco-MiniLM-L6-v2")
    args = parser.parse_args()
    with serve(args, "-m", args.embedder, "-m", args.reranker) as server:
        # Unless it is told not to, LangChain sends the token ids of OpenAI's own tokenizer.
        embeddings = OpenAIEmbeddings(
            model=args.embedder,
            base_url=server.url + "/v1",
            api_key="none",
            check_embedding_ctx_length=False,
        )
        reranker = CohereRerank(model=args.reranker, base_url=server.url, cohere_api_key="none", top_n=1)
        chat = ChatOpenAI(model=args.model, base_url=server.url + "/v1", api_key="none")

        store = InMemoryVectorStore.from_texts(PASSAGES, embeddings)
        for question, (index, word) in QUESTIONS.items():
            [best] = reranker.compress_documents(store.similarity_search(question, k=4), question)
            answer = chat.invoke(f"{best.page_content}\n\n{question}", max_tokens=48).content
            print(f"{question}\n  {best.page_content} ({best.metadata['relevance_score']:.3f})\n  {answer}")
            assert best.page_content == PASSAGES[index] and word in answer.lower()


if __name__ == "__main__":
    main()
