package trivium.interop;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.util.Scanner;
import org.springframework.amqp.core.Message;
import org.springframework.amqp.core.ReturnedMessage;
import org.springframework.amqp.rabbit.connection.CorrelationData;
import org.springframework.amqp.rabbit.core.RabbitTemplate;
import org.springframework.boot.CommandLineRunner;
import org.springframework.stereotype.Component;

/**
 * Reads commands from stdin and responds on stdout.
 *
 * <pre>
 * send KEY BODY    confirm BODY ack|nack [after CODE TEXT]
 * call KEY BODY    reply BODY
 * take QUEUE       took BODY
 * delay MS BODY    reminded BODY -MS
 * </pre>
 */
@Component
class Commands implements CommandLineRunner {
    private final RabbitTemplate template;

    Commands(RabbitTemplate template) {
        this.template = template;
    }

    @Override
    public void run(String... args) {
        var input = new Scanner(System.in);
        while (input.hasNext()) {
            String command = input.next();
            switch (command) {
                case "send" -> send(input.next(), input.next());
                case "call" -> call(input.next(), input.next());
                case "take" -> System.out.println("took " + template.receiveAndConvert(input.next()));
                case "delay" -> delay(input.nextLong(), input.next());
                default -> throw new IllegalArgumentException("unknown command " + command);
            }
        }
    }

    private void send(String key, String body) {
        var correlation = new CorrelationData();
        correlation.getFuture().thenAccept(confirm -> {
            String outcome = confirm.isAck() ? "ack" : "nack";
            ReturnedMessage returned = correlation.getReturned();
            if (returned != null) {
                outcome += " after " + returned.getReplyCode() + " " + returned.getReplyText();
            }
            System.out.println("confirm " + body + " " + outcome);
        });
        template.convertAndSend(Application.EXCHANGE, key, body, correlation);
    }

    private void delay(long ms, String body) {
        template.convertAndSend("later", "reminders", body, message -> {
            message.getMessageProperties().setDelayLong(ms);
            return message;
        });
    }

    private void call(String key, String body) {
        Message reply = template.sendAndReceive(key, new Message(body.getBytes(UTF_8)));
        System.out.println("reply " + (reply == null ? "timed out" : new String(reply.getBody(), UTF_8)));
    }
}
