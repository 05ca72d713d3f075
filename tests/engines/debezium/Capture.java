import io.debezium.engine.ChangeEvent;
import io.debezium.engine.DebeziumEngine;
import io.debezium.engine.format.Json;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.Properties;

/** Runs a connector with the properties of standard input, and writes each batch of events to a new file in a folder. */
public class Capture {
    public static void main(String[] arguments) throws IOException {
        Path folder = Path.of(arguments[0]);
        Properties properties = new Properties();
        properties.load(System.in);
        DebeziumEngine.create(Json.class)
                .using(properties)
                .notifying((events, committer) -> {
                    write(folder, events);
                    for (ChangeEvent<String, String> event : events) {
                        committer.markProcessed(event);
                    }
                    committer.markBatchFinished();
                })
                .using((DebeziumEngine.CompletionCallback) (success, message, error) -> System.exit(1))
                .build()
                .run();
    }

    private static void write(Path folder, List<ChangeEvent<String, String>> events) {
        if (events.isEmpty()) {
            return;
        }
        try (var files = Files.list(folder)) {
            long number = files.filter(file -> file.toString().endsWith(".jsonl")).count();
            Path partial = folder.resolve(".partial");
            Files.write(partial, events.stream().map(event -> String.valueOf(event.value())).toList());
            Files.move(partial, folder.resolve(number + ".jsonl"));
        } catch (IOException cause) {
            throw new UncheckedIOException(cause);
        }
    }
}
