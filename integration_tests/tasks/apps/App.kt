// Calls each Kotlin wrapper as an app would, in the folder of the programs. test_apps.py reads the rows that it prints.

import `in`.example.Older
import java.io.File
import java.nio.ByteBuffer
import java.nio.ByteOrder

private fun show(field: Any): String = when (field) {
    is String -> "x" + field.toByteArray().joinToString("") { "%02x".format(it) }
    is Boolean -> if (field) "1" else "0"
    is FloatArray -> field.joinToString(" ")
    is LongArray -> field.joinToString(" ")
    is IntArray -> field.joinToString(" ")
    else -> field.toString()
}

private fun row(name: String, vararg fields: Any) = println("row $name ${fields.joinToString(" ", transform = ::show)}")

private fun refusal(name: String, call: () -> Unit) = runCatching(call).onFailure { row(name, it.message!!) }

private fun Sequence<String>.join() = joinToString("")

private fun readSamples(path: String): FloatArray {
    val buffer = ByteBuffer.wrap(File(path).readBytes()).order(ByteOrder.nativeOrder()).asFloatBuffer()
    return FloatArray(buffer.remaining()).also { buffer.get(it) }
}

private fun readTexts() {
    val embedder = Embedder("Embedder.pte")
    for (text in listOf("", "A café")) row("embedding", embedder.embed(text))
    refusal("long_text") { embedder.embed("é".repeat(32769)) }
    for ((label, score) in Sentiment("Sentiment.pte").classify("The cat?", textPair = "It sat.")) row("pair", label, score)
    for (text in listOf("", "😀 Zoë sat in York")) {
        for (one in Tagger("Tagger.pte").tag(text)) {
            row("entities", one.label, one.score, one.word, text.take(one.start), text.take(one.end))
        }
    }
    val context = "😀 The cat sat in York."
    val answer = Answerer("Answerer.pte").answer("Who sat?", context)
    row("answer", answer.text, answer.score, context.take(answer.start), context.take(answer.end))
    row("candidates", ZeroShot("ZeroShot.pte").score("The cat sat.", "sea\ncat", multiLabel = true))
    val voice = Voice("Voice.pte")
    val speech = voice.speak("A cat sat on the mat, and then it went away.", seed = 3).reduce(FloatArray::plus)
    row("voice", speech.size, speech.slice(speech.indices step 997).toFloatArray())
    refusal("no_words") { voice.speak("") }
}

private fun seeImages() {
    val rgb = File("photo.rgb").readBytes().map { it.toInt() and 255 }
    val pixels = rgb.chunked(3) { (red, green, blue) -> (255 shl 24) or (red shl 16) or (green shl 8) or blue }.toIntArray()
    val classifier = ImageClassifier("ImageClassifier.pte")
    for ((label, score) in classifier.classify(pixels, 160, 120)) row("image", label, score)
    refusal("few_pixels") { classifier.classify(pixels, 160, 121) }
    refusal("wide_image") { classifier.classify(IntArray(401), 401, 1) }
    val frame = File("frame.nv21").readBytes()
    val ofFrames = FrameClassifier("FrameClassifier.pte")
    for ((label, score) in ofFrames.classify(frame, 160, 120, rotation = 90)) row("frame", label, score)
    refusal("odd_frame") { ofFrames.classify(frame, 160, 121) }
    refusal("few_bytes") { ofFrames.classify(frame, 160, 122) }
    for (threshold in listOf(1f, 0.2f)) {
        for (one in Detector("Detector.pte").detect(pixels, 160, 120, threshold)) {
            row("objects", one.label, one.score, one.left, one.top, one.right, one.bottom)
        }
    }
    val segmenter = Segmenter("Segmenter.pte")
    val numbers = segmenter.segment(pixels, 160, 120)
    for (place in numbers.indices step 997) row("pixels", segmenter.labels[numbers[place]])
    row("depths", Depth("Depth.pte").estimate(pixels, 160, 120).let { it.slice(it.indices step 997) }.toFloatArray())
    row("reading", Reader("Reader.pte").describe(pixels, 160, 120, maxNewTokens = 6).join())
    val chat = PhotoChat("PhotoChat.pte")
    repeat(2) { chat.addImage(pixels, 160, 120) }
    row("photo_chat", chat.generate("Why?", maxNewTokens = 6).join())
}

private fun writeTexts() {
    val chat = Chat("Chat.pte")
    for (message in listOf("Hi", "Why?", "Anew")) {
        val text = chat.generate(message, maxNewTokens = 6, system = "Sé", reset = message == "Anew").join()
        row("chat", text, chat.ending == Chat.Ending.LENGTH)
    }
    row("hostile_default", HostileChat("Chat.pte").generate("Hi", 6).join())
    val translator = Translator("Translator.pte")
    for (text in listOf("A cat.", "")) {
        val stopped = translator.generate("A dog.", maxNewTokens = 12).iterator().apply { next() }
        row("stopped", translator.ending == Translator.Ending.NOT_YET)
        row("translation", translator.generate(text, maxNewTokens = 12).join())
        if (text.isEmpty()) refusal("replaced") { stopped.next() }
    }
}

private fun hearAudio() {
    val clip = readSamples("clip.f32")
    val recording = readSamples("recording.f32")
    val classifier = AudioClassifier("AudioClassifier.pte")
    for ((label, score) in classifier.classify(clip)) row("audio", label, score)
    refusal("long_audio") { classifier.classify(recording) }
    val whisper = Whisper("Whisper.pte")
    row("speech", whisper.transcribe(clip, language = "de").join())
    for (phrase in whisper.transcribe(recording.copyOf(30400), returnTimestamps = true)) {
        row("phrases", phrase, whisper.times.start, whisper.times.endInclusive)
    }
    val ctc = Ctc("Ctc.pte")
    row("ctc", ctc.transcribe(recording).join())
    for (audio in listOf(clip, FloatArray(0))) {
        ctc.transcribe(recording.copyOf(100000), continues = true).first()
        row("ctc", ctc.transcribe(audio).join())
    }
    val start = ctc.transcribe(clip.copyOf(5000), continues = true).join()
    row("ctc", start + ctc.transcribe(clip.copyOfRange(5000, clip.size)).join())
}

private fun passTensors() {
    val plain = Plain("Plain.pte")
    val square = Plain.Shaped(floatArrayOf(1f, 2f, 3f, 4f), 2, 2)
    val line = Plain.Shaped(floatArrayOf(-1f, -2f), 1, 2)
    val counts = Plain.Shaped(longArrayOf(1, 0), 2)
    val first = plain.forward(x = square, rowCounts = counts, times = 3)
    for (one in listOf(first, plain.forward(line, Plain.Shaped(longArrayOf(5), 1), 2))) {
        row("plain", one.rowCounts.values, one.scaled.values, one.scaled.shape, one.positive.values, one.positive.shape)
    }
    refusal("rank") { plain.forward(Plain.Shaped(FloatArray(2), 2), counts, 3) }
    refusal("bound") { plain.forward(Plain.Shaped(FloatArray(10), 5, 2), Plain.Shaped(LongArray(5), 5), 3) }
    refusal("unequal") { plain.forward(line, counts, 3) }
    refusal("count") { plain.forward(Plain.Shaped(FloatArray(3), 2, 2), counts, 3) }
    val halves = plain.halve(Plain.Shaped(byteArrayOf(200.toByte(), 4, 6, 8), 1, 2, 1, 2))
    row("bytes", halves.values.map { it.toInt() }.toIntArray())
    row("constants", plain.getSizes().output0, plain.getSizes().output1, plain.getRate())
    row("older", Older("Older.pte").forward(Older.Shaped(floatArrayOf(1f, 2f), 1, 2)).values)
    val foreign = Foreign("Foreign.pte").forward(Foreign.Shaped(floatArrayOf(1f, 2f, 3f), 3))
    row("foreign", foreign.output0.values, foreign.output1.values)
    Module_("Module.pte").use { row("hostile_names", it.class_(), it.class_2(), it.method(), it.method1ABExitE()) }
}

fun main() {
    readTexts()
    seeImages()
    writeTexts()
    hearAudio()
    passTensors()
}
