// Each task in Kotlin. Each class is a wrapper, as from `lowerkit extract embedder.pte --code kotlin`.
// An app keeps such an object for as long as it needs the model, since loading takes time.

// --8<-- [start:embedding]
fun similarity(path: String, first: String, second: String) = Embedder(path).use { model ->
    // For embeddings of length 1, this is their cosine.
    model.embed(first).zip(model.embed(second)) { a, b -> a * b }.sum()
}
// --8<-- [end:embedding]

// --8<-- [start:classification]
fun showSentiment(path: String) = Sentiment(path).use { model ->
    val (label, score) = model.classify("What a lovely film!").first()
    println("$label: $score")
}
// --8<-- [end:classification]

// --8<-- [start:tagging]
fun showNames(path: String) = Tagger(path).use { model ->
    for (entity in model.tag("Ada Lovelace lived in London.")) {
        println("${entity.word} at ${entity.start}: ${entity.label}")
    }
}
// --8<-- [end:tagging]

// --8<-- [start:image]
// The pixels are those of bitmap.getPixels(pixels, 0, width, 0, 0, width, height).
fun showLabels(path: String, pixels: IntArray, width: Int, height: Int) = ImageClassifier(path).use { model ->
    for ((label, score) in model.classify(pixels, width, height).take(3)) println("$label: $score")
}
// --8<-- [end:image]

// --8<-- [start:detection]
fun showObjects(path: String, pixels: IntArray, width: Int, height: Int) = Detector(path).use { model ->
    for (box in model.detect(pixels, width, height, threshold = 0.7f)) {
        println("${box.label} from (${box.left}, ${box.top}) to (${box.right}, ${box.bottom})")
    }
}
// --8<-- [end:detection]

// --8<-- [start:segmentation]
fun showMiddle(path: String, pixels: IntArray, width: Int, height: Int) = Segmenter(path).use { model ->
    val numbers = model.segment(pixels, width, height)
    println(model.labels[numbers[height / 2 * width + width / 2]])
}
// --8<-- [end:segmentation]

// --8<-- [start:translation]
fun translate(path: String, text: String) = Translator(path).use { model ->
    model.generate("translate English to German: $text").joinToString("")
}
// --8<-- [end:translation]

// --8<-- [start:chat]
fun talk(path: String) = Chat(path).use { model ->
    for (message in listOf("Name a planet.", "How far away is it?")) {
        for (piece in model.generate(message, system = "Be brief.", temperature = 0.7f)) print(piece)
        println(if (model.ending == Chat.Ending.END_TOKEN) "" else " [cut short]")
    }
}
// --8<-- [end:chat]

// --8<-- [start:speech]
// The samples are one channel at 16,000 Hz, and there may be any number of them.
fun showTranscript(path: String, samples: FloatArray) = Whisper(path).use { model ->
    for (piece in model.transcribe(samples)) print(piece)
}
// --8<-- [end:speech]

// --8<-- [start:photo_chat]
fun askAbout(path: String, pixels: IntArray, width: Int, height: Int) = PhotoChat(path).use { model ->
    model.addImage(pixels, width, height)
    for (piece in model.generate("What is in this picture?")) print(piece)
}
// --8<-- [end:photo_chat]

// --8<-- [start:voice]
// Each piece can go to an AudioTrack while the next is made.
fun say(path: String, play: (FloatArray, Int) -> Unit) = Voice(path).use { model ->
    for (samples in model.speak("The train leaves at seven.")) play(samples, model.samplingRate)
}
// --8<-- [end:voice]
