package trivium.examples;

import static java.nio.charset.StandardCharsets.UTF_8;

import com.rabbitmq.client.Channel;
import com.rabbitmq.client.GetResponse;
import java.io.IOException;
import java.util.StringJoiner;

/** An exclusive queue that prints the messages routed to it. It is deleted with its connection. */
record Mailbox(Channel channel, String owner, String queue) {
    static Mailbox open(Channel channel, String owner) throws IOException {
        return new Mailbox(channel, owner, channel.queueDeclare().getQueue());
    }

    /** Consumes all queued messages and prints their bodies on one line. */
    void print() throws IOException {
        var line = new StringJoiner(", ", owner + ": ", "");
        GetResponse message;
        while ((message = channel.basicGet(queue, true)) != null) {
            line.add(new String(message.getBody(), UTF_8));
        }
        System.out.println(line);
    }
}
