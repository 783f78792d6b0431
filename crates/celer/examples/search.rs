//! Compares documents with a query, first by their embeddings and then with a reranker.

use celer::Model;

fn main() -> celer::Result<()> {
    let query = "Why is the sky blue?";
    let documents = ["Bread rises because of yeast.", "The sky looks blue because air scatters blue light."];

    let embedder = Model::load("sentence-transformers/all-MiniLM-L6-v2")?;
    let wanted = embedder.embed(&[query])?.remove(0);
    for (document, vector) in documents.iter().zip(embedder.embed(&documents)?) {
        let cosine: f32 = vector.iter().zip(&wanted).map(|(a, b)| a * b).sum();
        println!("{cosine:.2} {document}");
    }

    let reranker = Model::load("cross-encoder/ms-marco-MiniLM-L6-v2")?;
    let best = reranker.rerank(query, &documents)?[0];
    println!("The best is: {}", documents[best.index]);
    Ok(())
}
