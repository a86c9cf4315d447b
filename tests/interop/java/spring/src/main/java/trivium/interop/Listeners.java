package trivium.interop;

import static java.nio.charset.StandardCharsets.UTF_8;

import com.rabbitmq.client.Channel;
import java.io.IOException;
import java.util.Locale;
import java.util.concurrent.atomic.AtomicInteger;
import org.springframework.amqp.core.Message;
import org.springframework.amqp.rabbit.annotation.Exchange;
import org.springframework.amqp.rabbit.annotation.Queue;
import org.springframework.amqp.rabbit.annotation.QueueBinding;
import org.springframework.amqp.rabbit.annotation.RabbitListener;
import org.springframework.amqp.rabbit.listener.ConsumeOkEvent;
import org.springframework.context.event.EventListener;
import org.springframework.stereotype.Component;

/** Consumers that report on stdout when they start and what they receive. */
@Component
class Listeners {
    private final AtomicInteger failedAttempts = new AtomicInteger();

    @EventListener
    void onConsumerStarted(ConsumeOkEvent event) {
        System.out.println("consuming " + event.getQueue());
    }

    @RabbitListener(queues = "manual", ackMode = "MANUAL")
    void acknowledgeOnRedelivery(Message message, Channel channel) throws IOException {
        var properties = message.getMessageProperties();
        if (properties.isRedelivered()) {
            channel.basicAck(properties.getDeliveryTag(), false);
            System.out.println("manual " + decodeBody(message) + " acknowledged");
        } else {
            channel.basicNack(properties.getDeliveryTag(), false, true);
            System.out.println("manual " + decodeBody(message) + " requeued");
        }
    }

    @RabbitListener(queues = "uppercase")
    String toUpperCase(Message request) {
        return decodeBody(request).toUpperCase(Locale.ROOT);
    }

    @RabbitListener(queues = "failing")
    void fail(String body) {
        failedAttempts.incrementAndGet();
        throw new IllegalStateException("simulated failure for body " + body);
    }

    @RabbitListener(queues = "dead")
    void reportDeadLetter(Message message) {
        var death = message.getMessageProperties().getXDeathHeader().get(0);
        System.out.println("dead %s %s from %s, count %s, after %s attempts".formatted(
                decodeBody(message), death.get("reason"), death.get("queue"), death.get("count"), failedAttempts));
    }

    @RabbitListener(bindings = @QueueBinding(
            value = @Queue, exchange = @Exchange(Application.EXCHANGE), key = "anonymous"))
    void report(String body) {
        System.out.println("anonymous " + body);
    }

    @RabbitListener(bindings = @QueueBinding(
            value = @Queue("reminders"), exchange = @Exchange(name = "later", delayed = "true"), key = "reminders"))
    void reportDelayed(Message message) {
        System.out.println("reminded " + decodeBody(message) + " " + message.getMessageProperties().getReceivedDelayLong());
    }

    private static String decodeBody(Message message) {
        return new String(message.getBody(), UTF_8);
    }
}
