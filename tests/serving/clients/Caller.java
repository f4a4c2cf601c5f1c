import java.io.ByteArrayInputStream;
import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpRequest.BodyPublishers;
import java.net.http.HttpResponse.BodyHandlers;
import java.net.http.WebSocket;
import java.time.Duration;
import java.util.List;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CompletionStage;
import java.util.concurrent.TimeUnit;

/** Calls the server at args[0] with Java's default client, and prints a line for each answer. */
public class Caller {
    static final String ROW = "[0, 0, 0.1, 0.5]";
    static final String ACT = "{\"observation\": " + ROW + "}";

    public static void main(String[] args) throws Exception {
        var client = HttpClient.newHttpClient();
        var policy = args[0] + "/v1/policies/cartpole";
        var padded = " ".repeat(300_000) + ACT;
        var tensor = "{\"name\": \"observation\", \"datatype\": \"FP32\", \"shape\": [1, 4], \"data\": " + ROW + "}";
        for (var request : List.of(
                to(policy + "/act").POST(BodyPublishers.ofString(ACT)),
                to(policy + "/act").POST(BodyPublishers.ofString(padded)),
                to(policy + "/act").POST(BodyPublishers.ofInputStream(() -> new ByteArrayInputStream(ACT.getBytes()))),
                to(policy + "/act").expectContinue(true).POST(BodyPublishers.ofString(ACT)),
                to(args[0] + "/v2/models/cartpole/infer").POST(BodyPublishers.ofString("{\"inputs\": [" + tensor + "]}")),
                to(policy),
                to(args[0] + "/readyz").method("HEAD", BodyPublishers.noBody()))) {
            var response = client.send(request.build(), BodyHandlers.ofString());
            System.out.println(response.statusCode() + " " + response.body());
        }

        var answer = new CompletableFuture<String>();
        var listener = new WebSocket.Listener() {
            public CompletionStage<?> onText(WebSocket stream, CharSequence text, boolean last) {
                answer.complete(text.toString());
                return null;
            }
        };
        var address = URI.create(policy.replaceFirst("http", "ws") + "/stream");
        client.newWebSocketBuilder().buildAsync(address, listener).join().sendText(ACT, true);
        System.out.println("101 " + answer.get(30, TimeUnit.SECONDS));
    }

    static HttpRequest.Builder to(String url) {
        return HttpRequest.newBuilder(URI.create(url)).timeout(Duration.ofSeconds(30));
    }
}
